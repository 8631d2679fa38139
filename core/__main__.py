from llama_wizard.wizard.cli import main

main()
