"""nnU-Net folders with random weights, raw scans and nnU-Net's predictor: the tests use the benchmark's."""

from benchmarks.nnunet_folders import architecture, predict, predictor, write_model, write_scan

__all__ = ["architecture", "predict", "predictor", "write_model", "write_scan"]
