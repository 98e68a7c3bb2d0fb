from tunelet_cli.main import main

main()
