"""Reads jobs as lines of JSON, and answers each with its result and whether it can take another."""

import faulthandler
import json
import os
import sys
import traceback
from typing import Any

from benchmarks.gpu.device import Device
from benchmarks.gpu.measurements import Bench


def answer(device: Device, contender: str, task: str, arguments: Any) -> tuple[Any, bool]:
    try:
        result = Bench(device, contender).run(task, arguments)
    except Exception:
        result = {"error": traceback.format_exc()[-3000:]}
    return result, device.recover()


if __name__ == "__main__":
    faulthandler.enable()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever else is printed goes to the log.
    device = Device(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(answer(device, *json.loads(line))), file=answers, flush=True)
