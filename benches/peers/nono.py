"""Times nono's snapshots of a directory, for each line of input: "step" or "rewind". "wait" only waits for the first."""

import sys
import time

from nono_py import ExclusionConfig, SnapshotManager

WORKSPACE = sys.argv[1]

snapshots = SnapshotManager(f"{WORKSPACE}-by-nono", [WORKSPACE], ExclusionConfig(use_gitignore=True))
earlier = snapshots.create_baseline().number

for line in sys.stdin:
    if line.strip() == "wait":
        print(0, flush=True)
        continue
    began = time.perf_counter()
    if line.strip() == "step":
        manifest, changes = snapshots.create_incremental()
        earlier = manifest.number - 1
    else:
        changes = snapshots.restore_to(earlier)
    took = time.perf_counter() - began
    print(took if changes else "failed", flush=True)
