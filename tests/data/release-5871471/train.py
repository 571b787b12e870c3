import json, os, sys, time

import fake_gpu

row = json.load(open(os.environ["RLVRAM_CONFIG"]))
fake_gpu.stage("actor_update")
fake_gpu.hold(row["mib"])
time.sleep(0.5)
if row["mib"] > 40000:
    sys.exit(fake_gpu.OUT_OF_MEMORY)
fake_gpu.step(1)
