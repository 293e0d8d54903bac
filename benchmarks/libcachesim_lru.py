"""One LRU size on a Mooncake trace, as a user of libcachesim would get it. Runs in its environment.

python libcachesim_lru.py TRACE BLOCKS
"""

import json
import sys
from array import array
from pathlib import Path

import libcachesim
import numpy as np

BLOCK_TOKENS = 512
ORACLE_GENERAL = [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")]

ids, prompt_tokens = array("Q"), 0
with Path(sys.argv[1]).open() as lines:
    for row in map(json.loads, lines):
        prompt_tokens += row["input_length"]
        # Whole blocks, touched from the last to the first so that the deepest is evicted first.
        ids.extend(reversed(row["hash_ids"][: row["input_length"] // BLOCK_TOKENS]))
records = np.zeros(len(ids), ORACLE_GENERAL)
records["id"], records["size"], records["next"] = ids, 1, -1
records.tofile("trace.oracleGeneral")

reader = libcachesim.TraceReader("trace.oracleGeneral", libcachesim.TraceType.ORACLE_GENERAL_TRACE)
miss_ratio, _ = libcachesim.LRU(int(sys.argv[2])).process_trace(reader)
print(json.dumps({"hit_rate": (1 - miss_ratio) * len(ids) * BLOCK_TOKENS / prompt_tokens}))
