from emvb.cli import process

process()
