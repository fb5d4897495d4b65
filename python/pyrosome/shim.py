"""`python -m pyrosome.shim` prints the folder that, on PYTHONPATH, makes `import deep_ep` give Pyrosome."""

from pathlib import Path

FOLDER = Path(__file__).with_name("_shim")

if __name__ == "__main__":
    print(FOLDER)
