def pytest_addoption(parser):
    parser.addoption("--chaos-requests", type=int, default=120, help="how many requests the chaos test sends")
    parser.addoption("--chaos-seed", type=int, default=0, help="picks its faults, victims and requests")
