"""Written by crawlgate, and found through PYTHONPATH: the installed certifi, with the gate's roots.

certifi reads no variable, so a program that asks it for roots would not trust the gate otherwise.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

# This package's modules are now looked up in the installed one. If none is installed, the import
# fails, as it would without this file.
__path__ = [
    os.path.abspath(os.path.join(str(entry), __name__))
    for entry in sys.path
    if not os.path.basename(str(entry)).startswith("crawlgate-python-")
]
try:
    _installed = __import__(__name__ + ".__init__", fromlist=["where"])
except ImportError as error:
    if getattr(error, "name", None) == __name__ + ".__init__":
        error.name, error.msg = __name__, "No module named " + repr(__name__)
    raise
__version__ = _installed.__version__
__all__ = ["contents", "where"]


def where():
    return os.path.join(_HERE, "cacert.pem")


def contents():
    with open(where()) as roots:
        return roots.read()


# Some programs import the two functions from certifi.core.
core = sys.modules[__name__ + ".core"]
core.where, core.contents = where, contents
