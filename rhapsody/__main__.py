from rhapsody.cli import app

app(prog_name="rhapsody")
