import re

from benchmarks.nnunet import Job, benchmark_nnunet


def test_both_sides_run_and_agree():
    text = benchmark_nnunet(Job((64, 64, 24), 4, window=(16, 16, 16), features=(2, 4)), threads=1)
    assert float(re.search(r"([\d.]+)% of the labels", text)[1]) >= 99.7
    assert re.search(r"\| nnU-Net [\d.]+ +\| +[\d.]+ \| +[\d.]+ \|", text)
