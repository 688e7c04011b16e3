from ray_caption.cli import main

main()
