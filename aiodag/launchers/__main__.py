from aiodag.launchers.fork_server import main

main()
