from windowfit.cli import main

main(prog_name="windowfit")
