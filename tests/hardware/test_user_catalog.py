import pandas as pd
import pytest

from profiler.analysis.plan.request import offers_for
from profiler.core.errors import InputError
from profiler.hardware import catalogue
from profiler.hardware.offers import shipped_hardware
from profiler.hardware.user_catalog import with_own
from tests.support.cli import ROOT
from tests.support.shared import SHARED, needs_shared

HEADER = "instance,gpu,gpu_count,usd_per_hour,memory_gib,bandwidth_gb_s"


@pytest.fixture
def read(tmp_path):
    def call(text, encoding="utf-8"):
        (tmp_path / "own.csv").write_bytes(text.encode(encoding))
        hardware, _ = with_own(shipped_hardware(), tmp_path / "own.csv")
        return {each.instance: each for each in hardware.instances}

    return call


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{HEADER}\nBüro,X1,2,1.006,4.45E+01,1555\n", "utf-8"),
        (f'{HEADER}\r\nBüro,X1,2.0,"1,006","44,5","1,555"\r\n,,,,,\r\n', "utf-8-sig"),
        (f"sep=;\n{HEADER.upper().replace(',', ';')}\nBüro; X1 ;2;1,006;44,50;1.555", "cp1252"),
        (
            "Instance\tGPU\tGPUs\tPrice\tMemory (GiB)\tBandwidth GB/s\tWho\n"
            "Büro\tX1\t2\t$1.006\t44.5\t1\u00a0555,0\t\n",
            "utf-16",
        ),
    ],
)
def test_as_spreadsheets_save_it(read, text, encoding):
    offer = read(text, encoding)["Büro"]
    assert (offer.gpu_count, offer.usd_per_hour, offer.has_ec2_price) == (2, 1.006, False)
    assert (offer.gpu.name, offer.gpu.total_bytes, offer.gpu.bandwidth_gb_s) == (
        "X1",
        89 * 2**29,
        1555,
    )
    assert (offer.gpu.compute_capability, offer.gpu.bf16_tflops) == (None, None)


def test_the_manuals_example_adds_one_instance_and_reprices_another(read):
    page = (ROOT / "docs" / "planning.md").read_text()
    instances = read(page.split("```csv\n")[1].split("```")[0])
    assert instances["lab-node"].gpu.bf16_tflops == 149.7
    assert instances["p5.48xlarge"][1:5] == (8, "p5.48xlarge", 31.5, "2026-12-01")


def test_a_rate_that_the_catalogue_lacks_reaches_its_instances(read):
    gpu = read("gpu,bf16_tflops\na10g,70\n")["g5.xlarge"].gpu
    assert (gpu.name, gpu.bf16_tflops, gpu.bandwidth_gb_s) == ("A10G", 70, 600)


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ("l4,23.5", "every instance with L4 now has 23.50 GiB a GPU, in place of 22.03 GiB"),
        ("X1,48", "48 GiB for X1 looks like its marketed size"),
        ("X1,44.3", "No instance has X1"),
    ],
)
def test_a_row_that_may_surprise_its_author_is_remarked_on(tmp_path, row, note):
    (tmp_path / "own.csv").write_text(f"gpu,memory_gib\n{row}")
    assert note in offers_for((), (), [tmp_path / "own.csv"])[1][0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,h100,2,1,5,,", "7 cells, and the header 6"),
        ("a,h100,2", "3 cells"),
        ("a,h100,two,1,,", "gpu_count: expected a number"),
        ("a,h100,1.5,1,,", "gpu_count: expected 1 to 64"),
        ("a,h100,2,-1,,", "usd_per_hour"),
        ("a,h100,2,3 €,,", "usd_per_hour"),
        ("a,h100,2,nan,,", "usd_per_hour"),
        ("a,X1,2,1,81559,", "memory_gib: expected 1 to 999"),
        ('a,h100,2,"$1,250",,', "usd_per_hour: expected 0 to 999"),
        ("a,l4,1,1,24,", "CUDA sees less than 24 GiB of one L4"),
        ("a,h100,8,1,640,", "CUDA sees less than 80 GiB"),
        (",X1,2,,44.3,", "a count needs an instance"),
        ("a,X1,2,1,,900", "X1 needs memory_gib"),
        ("a,X1,2,1,,", "Unknown GPU 'X1'"),
        ("a,,2,1,,", "needs gpu and gpu_count"),
        (",h100,2,1,,", "names no instance"),
        ("GOOD,h100,2,1,,", "an earlier row has GOOD too"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(InputError, match=rf"^\S+own.csv:4: .*{message}[^\n]*$"):
        read(f"{HEADER}\ngood,h100,1,1,,\n\n{row}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("a,h100,2\nb,l4,1", "needs instance or gpu"),
        ("instance,usd_per_huor\na,1", "Did you mean 'usd_per_hour'"),
        ("instance,price,usd_per_hour\na,1,2", "two columns"),
        ("instance,Price (€)\na,1", "not in dollars"),
        ('instance,price\n"a,1', "Check the quotes"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_a_bad_file(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@needs_shared
def test_the_shipped_catalogue_agrees_with_its_source():
    source = shipped_hardware()._replace(instances=())
    for name in ("gpus.csv", "aws-instances.csv"):
        source, _ = with_own(source, SHARED / "catalog" / name)
    shipped = {each._replace(total_spread_bytes=0) for each in catalogue()}
    older = {each._replace(total_spread_bytes=0) for each in source.own_gpus}
    assert older <= shipped
    newer = pd.read_csv(SHARED / "field" / "gpus.csv", index_col="nvml_name")
    for gpu in shipped - older:
        row = newer.loc[gpu.nvml_name]
        total = row.cuda_total_gib_min
        total = newer.cuda_total_gib_min["NVIDIA L40"] if gpu.name == "L20" else total
        assert gpu.total_bytes == round(total * 2**30)
        assert gpu.compute_capability == row.compute_capability
    assert [each[1:5] for each in source.instances] == [
        e[1:5] for e in shipped_hardware().instances
    ]
