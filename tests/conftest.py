def pytest_configure(config):
    # A NumPy warning that reaches the user is a bug. Tests of emvb's own use `pytest.warns`.
    config.addinivalue_line("filterwarnings", "error::RuntimeWarning")
    config.addinivalue_line("filterwarnings", "ignore::emvb.errors.EmvbWarning")
