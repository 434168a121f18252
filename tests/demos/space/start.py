"""Starts the app under the real `spaces` package, on a machine without CUDA. Only the driver's part is left out."""

if __name__ == "__main__":
    import torch

    torch.version.cuda = "12.8"
    torch.cuda._is_in_bad_fork = bool  # gives False, and can be pickled
    torch._C._cuda_init = lambda: None

    import spaces

    spaces.zero.torch.init = spaces.zero.torch.move = lambda *_, **__: None

    from demos.launch import main

    main()
