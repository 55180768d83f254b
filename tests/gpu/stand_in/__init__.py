"""A stand-in for CUDA and NCCL, which has a GPU's timing and none of its arithmetic. Importing this installs it.

It replaces torch's and the driver's functions, so aiodag's own GPU code runs unchanged. It models these traps:

- Kernels run later, on a thread for each stream. Until then their outputs hold garbage.
- A kernel that fails poisons the context, and every later call raises.
- Memory that one stream allocated may be used on the default stream only after `record_stream`.
- The current device and stream belong to a thread.
- An NCCL operation whose peer has died never ends until it is aborted, and then it reports success.
  So do the operations of the other ranks, with garbage for a result.
- NCCL connects on its first use. That blocks its thread until all ranks have come, and an abort waits for it.
- NCCL refuses two ranks on one GPU.

It is written from the same reading of those libraries as the code that it tests, so it cannot confirm that reading.
"""

from tests.gpu.stand_in import driver, nccl, streams, tensors

for part in (streams, tensors, driver, nccl):
    part.install()
