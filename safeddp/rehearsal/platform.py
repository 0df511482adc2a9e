"""The machine as the launcher sees it in a rehearsal: nodes with virtual GPUs, whose ranks run on the CPU."""

from safeddp.errors import LaunchError
from safeddp.launcher.cluster import environments
from safeddp.rehearsal import findings
from safeddp.rehearsal.plan import Plan
from safeddp.session.platform import Platform
from safeddp.utils.messages import user_line

ENVIRONMENT = environments.ClusterEnvironment(
    "safeddp rehearse",
    "NODE_RANK",
    "SAFEDDP_NODES",
    "",
    "",
    ("SAFEDDP_JOB",),
    starts_ranks=False,
    is_on_one_machine=True,
)


class VirtualPlatform(Platform):
    is_real, cluster = False, ENVIRONMENT

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def gpu_count(self) -> int:
        return self.plan.gpus

    def backend(self, asked: str | None, local_size: int) -> str:
        super().backend(asked, local_size)  # which refuses what the real job would
        return "gloo"

    def set_up_rank(self) -> None:
        from safeddp.rehearsal import setup  # only now, since that imports torch

        setup.set_up(self, self.plan)

    def check_larger_world(self, asked: int, running: int) -> None:
        raise LaunchError(  # the script's address is the real cluster's, and nobody would come
            f"The script asks for {asked} ranks, but the rehearsal has {running}.\n  {user_line()}\n"
            "Make --gpus and --nodes agree with the script's own flags."
        )

    def note_error(self, error: Exception) -> None:
        findings.record_error(self.plan.folder, error)

    def note_fault(self, line: str, text: str, is_error: bool) -> None:
        findings.record(self.plan.folder, "fault", line, text, is_error)
