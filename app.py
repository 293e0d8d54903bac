"""The explorer, for `streamlit run app.py`. Its settings are in .streamlit/config.toml."""

import streamlit as st

from sim.explorer import server
from sim.explorer.main import main

app = st.App(main, middleware=server.MIDDLEWARE, lifespan=server.lifespan)
