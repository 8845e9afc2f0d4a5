"""Looks at itself, and starts workers."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading


def square(n):
    return n * n


if __name__ == "__main__":
    print([int(word) for word in os.environ["CUDA_VISIBLE_DEVICES"].split(",")], sys.argv, sys.path, sys.flags)
    print(sys.gettrace(), sys.getprofile(), sys.excepthook is sys.__excepthook__, pickle.dumps(square))
    for method in ("spawn", "fork", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(square, range(4)))
    print(subprocess.run([sys.executable, "-c", "import sys; print(sys.path)"], capture_output=True).stdout)
    print([thread.name for thread in threading.enumerate()])
