"""The front ends that give a task: a file of TOML, TotalSegmentator, and what nnU-Net combines."""
