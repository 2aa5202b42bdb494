import re

from benchmarks.nnunet import Job, benchmark_nnunet


def test_both_sides_run_and_agree():
    text = benchmark_nnunet(
        Job((64, 64, 24), 4, window=(16, 16, 16), features=(2, 4), has_stages=True, yardstick=4), threads=1
    )
    assert float(re.search(r"([\d.]+)% of the labels", text)[1]) >= 99.7
    assert re.search(r"\| nnU-Net [\d.]+ +\| +[\d.]+ \| +[\d.]+ \|", text)
    stages = dict(re.findall(r"\| (network|cutting and blending|in all) +\| +([\d.]+)", text))
    assert len(stages) == 3 and 0 < float(stages["in all"]) >= float(stages["network"])
    assert "times its 27 windows in the network of 4 classes" in text
