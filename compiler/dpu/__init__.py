"""Offloads operators to a DPU through TVM's BYOC. `partition.py` shows the steps in order."""
