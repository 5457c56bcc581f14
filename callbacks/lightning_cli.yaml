seed_everything: 0
trainer:
  max_epochs: 1
  callbacks:
    - class_path: mfu_monitor.MFUCallback
      init_args: # all optional
        log_every_n_steps: 5
        attention: full
