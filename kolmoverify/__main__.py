from kolmoverify.cli import main

main()
