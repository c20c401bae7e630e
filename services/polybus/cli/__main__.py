from polybus.cli.main import main

main()
