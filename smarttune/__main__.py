from smarttune.cli import main

raise SystemExit(main())
