import json, os, sys, time

import fake_gpu

size = json.load(open(os.environ["RLVRAM_CONFIG"]))["size"]
rank, nodes = int(os.getenv("RLVRAM_NODE_RANK", 0)), int(os.getenv("SLURM_NNODES", 1))
is_last = rank == nodes - 1
fake_gpu.stage("actor_update")
fake_gpu.hold(min(40000, 15000 * size) if is_last else 9000)
time.sleep(1)
if size > 2:
    sys.exit(fake_gpu.OUT_OF_MEMORY) if is_last else time.sleep(60)
for step in 1, 2:
    time.sleep(0.3)
    fake_gpu.step(step, tokens=100 * size)
