"""A setting for XLA's runtime is honoured, or the program is told once what to do instead."""

import textwrap

import pytest

from outboard import runtime_settings
from servers import OUTBOARD, run_command, run_python

COUNT = "--xla_force_host_platform_device_count"
SHARDED = """
import jax, numpy as np
count = jax.device_count()
print(count, jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(count))[0])
"""


@pytest.fixture
def run(tmp_path):
    def run(code, *flags, **variables):
        (script := tmp_path / "program.py").write_text(textwrap.dedent(code))
        return run_command(*OUTBOARD, "run", "--platform", "cpu", *flags, script, **variables)

    return run


@pytest.mark.parametrize(
    ("environment", "options", "count"),
    [
        ({"XLA_FLAGS": f"{COUNT}=2 {COUNT}=3"}, {"jax_num_cpu_devices": -1}, 3),
        ({"XLA_FLAGS": f"{COUNT}=2"}, {"jax_num_cpu_devices": 5}, 5),
        ({"JAX_NUM_CPU_DEVICES": "6"}, {}, 6),
        ({"LIBTPU_INIT_ARGS": " --xla_tpu_use_enhanced_launch_barrier=true"}, {}, None),
    ],
)
def test_the_device_count_is_read_as_jax_reads_it(environment, options, count):
    assert runtime_settings.read(environment, options) == runtime_settings.RuntimeSettings(
        {}, count
    )


def test_xla_flags_may_name_a_file(tmp_path):
    (path := tmp_path / "flags").write_text(f"{COUNT}=2\n--xla_dump_to=here\n")
    found = runtime_settings.read({"XLA_FLAGS": str(path)}, {})
    assert (found.variables, found.cpu_devices) == ({"XLA_FLAGS": "--xla_dump_to=here"}, 2)


def test_a_program_may_ask_for_fewer_devices_than_the_server_has(four_device_server):
    address = four_device_server.address
    result = run_python(SHARDED, OUTBOARD_ADDRESS=address, XLA_FLAGS=f"{COUNT}=2")
    assert (result.stdout, result.stderr) == ("2 2.0\n", "")


def test_each_setting_without_effect_is_named_once(four_device_server, tmp_path):
    result = run_python(
        SHARDED + "jax.extend.backend.clear_backends(); jax.devices()",
        OUTBOARD_ADDRESS=four_device_server.address,
        JAX_NUM_CPU_DEVICES=8,
        JAX_PLATFORMS="cuda",
        XLA_FLAGS=f"--xla_dump_to={tmp_path} --xla_cpu_enable_fast_math=false "
        "--xla_disable_all_hlo_passes=false",
        LIBTPU_INIT_ARGS="--xla_tpu_scoped_vmem_limit_kib=1",
        XLA_PYTHON_CLIENT_MEM_FRACTION=".5",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        CUDA_VISIBLE_DEVICES=1,
    )
    assert (result.returncode, result.stdout) == (0, "4 4.0\n")
    for words in (
        *("`outboard serve` with --cpu-devices 8", "JAX_PLATFORMS", "--xla_dump_to"),
        *("LIBTPU_INIT_ARGS", "XLA_PYTHON_CLIENT_MEM_FRACTION", "CUDA_VISIBLE_DEVICES"),
        "--xla_disable_all_hlo_passes",
    ):
        assert result.stderr.count(words) == 1
    assert "fast_math" not in result.stderr
    assert "PREALLOCATE" not in result.stderr


def test_outboard_run_honours_the_shells_settings(run, tmp_path):
    result = run(SHARDED, XLA_FLAGS=f"{COUNT}=3 --xla_dump_to={tmp_path}/dump")
    assert (result.stdout, result.stderr) == ("3 3.0\n", "")
    assert list(tmp_path.glob("dump/*after_optimizations*"))


def test_outboard_run_honours_what_the_script_sets(run, tmp_path):
    code = f"""
import os, jax
os.environ["XLA_FLAGS"] = "--xla_dump_to={tmp_path}/dump"
jax.config.update("jax_num_cpu_devices", 3)
"""
    result = run(code + SHARDED)
    assert (result.stdout, result.stderr) == ("3 3.0\n", "")
    assert list(tmp_path.glob("dump/*after_optimizations*"))


def test_outboard_run_keeps_a_server_that_holds_something(run):
    code = """
        import subprocess, sys, jax, outboard
        publish = "import numpy, outboard; outboard.publish('kept', {'x': numpy.int32(7)})"
        subprocess.run([sys.executable, "-c", publish], check=True)
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count(), outboard.attach("kept")["x"])
    """
    result = run(code)
    assert result.stdout == "1 7\n"
    assert "`outboard run` with --cpu-devices 3" in result.stderr


def test_outboard_run_reports_a_setting_that_xla_refuses(run):
    result = run("import os, jax; os.environ['XLA_FLAGS'] = '--xla_no_such_flag'; jax.devices()")
    assert result.returncode == 1
    assert "xla_no_such_flag" in result.stderr
    assert "with this program's settings" in result.stderr.splitlines()[-1]
