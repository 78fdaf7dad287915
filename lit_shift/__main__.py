from lit_shift.cli.main import main

main()
