"""What the monitor does inside the job: it writes facts in the journal. The watcher judges them."""
