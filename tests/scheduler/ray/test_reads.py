"""What a user's code reads on a worker whose variables and working directory are not the driver's."""

from tests.support.fleet import InProcess, ran
from tests.support.reading import number_validated_on, reasons, with_data, write

READS = """
beside = int((HERE / 'n.txt').read_text()) * importlib.import_module('si' + place).N
return beside * int(open('FAR').read()) * int(os.getenv('FLEET_NUMBER', 1)) + os.path.exists('only-here')"""


def test_files_beside_the_code_are_sent_and_the_rest_is_checked_where_it_was_read(
    ray_cluster, fleet, tmp_path, monkeypatch
):
    with_data(fleet, READS.replace("FAR", str(tmp_path / "n.txt")), place="zes")
    write(fleet.folder / "sizes.py", "N = 1")
    write(fleet.folder / "n.txt", 2)
    write(tmp_path / "n.txt", 3)
    assert fleet.run(address=ray_cluster.address).ok and number_validated_on(fleet) == 6
    assert "only a worker can tell" in reasons(fleet, "samples")

    monkeypatch.setenv("FLEET_NUMBER", "7")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "only-here", "")
    assert not ran(fleet.run(address=ray_cluster.address))

    write(fleet.folder / "sizes.py", "N = 5")
    assert reasons(fleet, "samples") == f"file {fleet.folder}/sizes.py changed"
    write(fleet.folder / "sizes.py", "N = 1")
    write(tmp_path / "n.txt", 4)
    assert fleet.run(address=ray_cluster.address).ok and number_validated_on(fleet) == 8

    monkeypatch.setattr("pipeline.fleet.run.RayExecutor", InProcess(tmp_path / "node"))
    assert fleet.run().ok and number_validated_on(fleet) == 57
