import json

import pytest

from clfreq.core.errors import InputError
from clfreq.gpu import catalog
from clfreq.model.evidence import Evidence, Work
from clfreq.system.files import decode
from clfreq.training.sweeps import read_measurements, read_observations, read_workloads

TITAN = catalog.named("gtx-titan-x")
HEADER = "workload,core_mhz,mem_mhz,time_ms,power_w\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "table").write_bytes(text.encode(encoding))
        return tmp_path / "table"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,1013,3505,1250,120.125\n",
        "Sweep of Monday\r\n\r\nPower_W;Workload;Core MHz;MemMHz;Time (ms)\r\n120,125;a;1013;3505;1.250,0\r\n;;;;\r\n",
        "workload;core_mhz;mem_mhz;time_ms;power_w\na;1013;3505;1250;120,125\n",
        "kernel, clocks.current.graphics [MHz], clocks.current.sm [MHz], clocks.current.memory [MHz], "
        "time [s], power.draw [W]\na, 1013 MHz, 1013 MHz, 3505 MHz, 1.25, 120.125 W\n",
        "workload\tcore_mhz\tmem_mhz\ttime_us\tenergy (J)\na\t1.013 GHz\t3,505\t1250000\t150.15625\n",
        HEADER + ",-,-,s,W\na,1013,3505,1.25,120.125\nTotal,1013,3505,1.25,120.125\n",
        "workload,time_ms,gpu,pwr,gtemp,sm,mem,enc,mclk,pclk\n,ms,Idx,W,C,%,%,%,MHz,MHz\n"
        "a,1250,0,120.125,61,100,45,-,3505,1013\n",
        "#gpu, sm, mem, pwr, mclk, pclk, kernel, time\n#Idx, %, %, W, MHz, MHz\n"
        "0, 99, 5, 120.125, 3505, 1013, a, 1250\n",
        "workload,sm,mem,time,power [mW]\na,1013,3505,1250,120125\n",
        "```\n" + HEADER + 'a,"1,013",3505,1250000 µs,120.125\n# again\n' + HEADER + "```\n",
    ],
)
def test_tables_as_people_save_them(saved, text, encoding):
    (row,) = read_measurements(saved(text, encoding), TITAN).pop("a")
    assert (*row.clocks, row.time_ms, row.energy_mj) == pytest.approx((1013, 3505, 1250, 150156.25))


@pytest.mark.parametrize(
    "text, message",
    [
        ("title\nworkload,core_mhz,mem_mhz,power_w\na,975,3505,9\n", "line 2: no column named time_ms"),
        ("workload,core_mhz,mem_mhz,time_ms\na,975,3505,9\n", "line 1: no column named power_w or energy_mj"),
        (HEADER + "\na,975,3505,-1,100\n", "line 3: time_ms is negative"),
        (HEADER + "a,975,3505,0,100\n", "line 2: time_ms is zero"),
        (HEADER + "a,980,3505,1,100\n", "line 2: .* no clock pair 980/3505 MHz; the nearest is 975/3505"),
        (HEADER + "a,975,3505,1 W,100\n", "line 2: time_ms is '1 W'"),
        (HEADER + "a,975,3505,1,5,100\n", "line 2: 6 cells"),
        (HEADER.replace("\n", ",time_ms\n"), "two columns are named time_ms"),
        (HEADER, "no rows"),
        ("", "no column named workload"),
        ("workload,sm,mem,time,pwr\na,100,45,1,100\n", "line 1: no column named core_mhz, mem_mhz .* pclk and mclk"),
        (HEADER + "a,975,3505,1,200000\n", "line 2: power_w is 200,000 W, .* limit of 250 W .* in mW"),
        (HEADER + "a,975,3505,1,0.2\n", "line 2: power_w is 0.2 W, .* in kW"),
        (HEADER + "a,975,3505,1,1500\n", "line 2: power_w is 1,500 W, .* cannot draw$"),
        (HEADER.replace("power_w", "energy") + "a,975,3505,10,2\n", "line 2: .* 0.2 W, .* the energy in J"),
        (HEADER + "a,975,3505,1.2,100\na,595,3505,1900,90\n", "line 3: time_ms is 1900, and 1.2 in line 2"),
    ],
)
@pytest.mark.parametrize("read", [read_measurements, read_observations])
def test_faults_are_named_with_their_line(saved, read, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text), TITAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_names_keep_their_letters(saved, encoding):
    assert [workload.name for workload in read_workloads(saved("workload\rœuf-€\rÜ\r", encoding))] == ["œuf-€", "Ü"]


def test_a_comment_may_be_in_any_encoding_and_an_empty_file_causes_no_warning(saved, caplog):
    assert [workload.name for workload in read_workloads(saved("# 測定、一回\nworkload\na\n", "shift-jis"))] == ["a"]
    assert decode(b"") == "" and not caplog.records


def test_the_utilisations_of_dmon_are_features(saved):
    (workload,) = read_workloads(saved("workload,sm,mem\na,100,1\n"))
    assert workload.evidence.utilisation == {"sm_util": 1, "dram_util": 0.01}


def test_columns_that_are_aligned_as_dmon_prints_them(saved):
    text = "# workload    pwr   sm  mem  mclk  pclk  time_ms\n# Idx   W   %   %   MHz   MHz   ms\n"
    text += "    a  180  100   12  3505   975   2.5 \n"
    (seen,) = read_observations(saved(text), TITAN)["a"]
    assert (*seen.clocks, seen.power_w, seen.time_ms) == (975, 3505, 180, 2.5)


def test_an_observation_may_lack_its_power(saved):
    (seen,) = read_observations(saved(HEADER + "a,975,3505,2,[N/A]\n"), TITAN)["a"]
    assert (seen.time_ms, seen.power_w) == (2, None)


def test_workloads_give_whichever_features_they_have(saved):
    text = "Workload,sf,gl_access,DRAM util [%],dram_bytes,items,note\na,3,1,,,,x\nb,,,74,2 MiB,64,\nc\n"
    a, b, c = (workload.evidence for workload in read_workloads(saved(text)))
    assert (a.shares["sf"], a.shares["int_add"], a.work, a.utilisation) == (0.75, 0, None, None)
    assert b == Evidence(work=Work(dram_bytes=2**21, items=64), utilisation={"dram_util": 0.74})
    assert c == Evidence()


@pytest.mark.parametrize(
    "text, message",
    [
        ("workload\na\na\n", "line 3: .* twice"),
        ("workload,dram_util\na,74\n", "line 2: .* write 74%"),
        ("workload,sf,gl_access\na,NaN,1\n", "line 2: sf is 'NaN'"),
    ],
)
def test_faulty_workloads(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_workloads(saved(text))


def test_a_device_file_gives_facts_or_takes_them_from_its_name(saved):
    device = {"Name": "NVIDIA Tesla T4 16GB", "clocks": {"5001 MHz": [900, "600"]}, "power_limit_w": "60.00 W"}
    table = catalog.lookup(saved(json.dumps(device), "utf-16"))
    assert (table.pairs, table.stock) == (((600, 5001), (900, 5001)), (900, 5001))
    assert (table.architecture, table.fp32_lanes, table.bus_bits, table.power_limit_w) == ("turing", 2560, 256, 60)


@pytest.mark.parametrize(
    "device, message",
    [
        ({}, "'clocks' is missing"),
        ({"clocks": {"877": []}}, "list of core clocks"),
        ({"clocks": {"877": [-5]}}, "'-5' is not a clock"),
        ({"clocks": {"877": [900]}, "stock": {"core_mhz": 900}}, "'stock' needs"),
        ({"clocks": {"877000": [900]}}, "in kHz"),
        ({"clocks": {"877": [900]}, "power_limit_w": 300000}, "in mW"),
        ({"clocks": {"877": [900]}, "bus_bits": "wide"}, "bus_bits"),
    ],
)
def test_faulty_devices(saved, device, message):
    with pytest.raises(InputError, match=message):
        catalog.lookup(saved(json.dumps(device)))
