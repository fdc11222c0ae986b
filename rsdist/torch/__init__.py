"""Importing this gives torch.distributed the backend "rsdist".

```python
import rsdist.torch
torch.distributed.init_process_group("rsdist")
```
"""

try:
    import torch.distributed
except ModuleNotFoundError as error:
    if error.name not in ("torch", "torch.distributed"):
        raise
    raise ModuleNotFoundError(
        "rsdist.torch needs PyTorch. Install it with `pip install torch`.", name="torch"
    ) from None

from rsdist.torch import compiler, patches
from rsdist.torch.creation import create_group
from rsdist.torch.group import DEVICES, NAME, TorchGroup
from rsdist.torch.work import TorchWork

torch.distributed.Backend.register_backend(NAME, create_group, extended_api=True, devices=DEVICES)
compiler.exclude(TorchGroup, TorchWork)
patches.apply()

__all__: list[str] = []
