"""Finding the other tasks of a job that torchrun, srun or mpirun has started."""
