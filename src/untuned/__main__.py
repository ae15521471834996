from untuned.cli.main import main

main()
