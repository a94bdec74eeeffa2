from lmkiln.cli.main import main

main()
