from aiodag.launchers.nursery import main

main()
