"""`smarttune run` puts this folder on PYTHONPATH, for installations in which Python reads no `smarttune.pth`."""

import os
import sys

if os.environ.get("SMARTTUNE_INSTALL"):
    __import__("_smarttune_startup")
# This module hides any other of its name, which must run too.
_own = sys.modules.pop(__name__)
sys.path[:] = [each for each in sys.path if each != __file__.rpartition("/")[0]]
try:
    __import__(__name__)
finally:
    sys.modules.setdefault(__name__, _own)
