from mmstitch_cli.main import main

main()
