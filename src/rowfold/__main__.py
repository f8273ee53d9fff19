from rowfold.cli import main

raise SystemExit(main())
