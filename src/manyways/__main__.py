from manyways.cli import main

main()
