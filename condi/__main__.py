from condi.cli import main

main(prog_name="condi")
