from flatfit.cli import main

main()
