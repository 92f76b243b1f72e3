from tfsgen.cli.main import main

main()
