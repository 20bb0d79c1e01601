from emvb.cli import main

main()
