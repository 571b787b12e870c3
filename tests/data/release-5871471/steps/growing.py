import time

import fake_gpu

for step in range(1, 13):
    for stage, mib in ("rollout", 20000), ("actor_update", 30000 + 200 * step):
        fake_gpu.stage(stage)
        fake_gpu.hold(mib)
        time.sleep(0.3)
    fake_gpu.step(step, tokens=1000)
