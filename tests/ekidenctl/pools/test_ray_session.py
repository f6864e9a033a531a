from contextlib import redirect_stdout

from ray._private.worker import print_worker_logs

from ekidenctl.pools.ray_session import RequestLinesOnly


def test_rays_notices_stay_out_of_the_request_log(capsys):
    with redirect_stdout(RequestLinesOnly()) as stdout:
        print_worker_logs({"pid": 1, "lines": ['{"id":1}', '{"id":2}']}, stdout, ignore_prefix=True)
        print_worker_logs({"pid": "raylet", "lines": ["A worker died"]}, stdout)
    out, err = capsys.readouterr()
    assert out == '{"id":1}\n{"id":2}\n'
    assert err.endswith("A worker died\n")
