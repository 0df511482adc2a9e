"""Python runs this at its start. Once torch starts CUDA, it gets operators that work without a GPU."""

import importlib.abc
import importlib.util
import os
import sys


def _load(name):
    # Under torch's name, so that safeddp's reports take these frames for torch's, as they take real kernels.
    spec = importlib.util.spec_from_file_location(f"torch.{name}", f"{os.path.dirname(__file__)}/{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _set_up(torch):
    # These libraries would talk to the driver themselves.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._lazy_call(lambda: _load("simulated_operators").register(_load("cuda_only_operators").FORMULAS))


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Importing torch here would cost every helper process seconds, and come before a script's own variables."""

    _is_finding = False

    def find_spec(self, name, path, target=None):
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        spec = importlib.util.find_spec(name)
        self._is_finding = False
        run_torch = spec.loader.exec_module

        def exec_module(torch):
            run_torch(torch)
            _set_up(torch)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AfterTorch())
