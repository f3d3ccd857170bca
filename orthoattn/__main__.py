from orthoattn.cli import main

main()
