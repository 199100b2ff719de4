from spanbrake.console.main import main

raise SystemExit(main())
