from modelstage.cli import main

main()
