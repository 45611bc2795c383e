from freqseg.cli import main

main()
