from bench.recovery.cli import main

raise SystemExit(main())
